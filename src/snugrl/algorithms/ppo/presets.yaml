presets:
  - envs: ["*"]
    game: true
    recurrent: true
    settings:
      steps: 1M
      envs: 64
      net: {hidden: [128], activation: relu, normalizer: peak}
      algo: {rollout_steps: 32, sequence_length: 16, epochs: 3, lr: 1e-3, lr_decay_to: 0.05, gamma: 1,
             entropy_coef: 0.02, normalize_obs: true, normalize_reward: true}

  # Poker needs a policy that mixes its moves. A large entropy bonus keeps self-play from circling round it.
  - envs: ["openspiel/*poker*", "rlcard/*holdem", "pettingzoo/classic/*holdem*"]
    game: true
    settings:
      steps: 1M
      envs: 128
      net: {hidden: [128, 128], activation: relu}
      selfplay: {opponents: current}
      algo: {rollout_steps: 32, epochs: 2, lr: 1e-3, lr_decay_to: 0.02, gamma: 1, entropy_coef: 0.1}

  # A kernel of 4 sees a whole line, and the discount prefers a win now to one later. Random play leads to positions
  # that self-play alone never shows.
  - envs: ["pettingzoo/classic/connect_four*", "openspiel/connect_four*"]
    game: true
    settings:
      steps: 1M
      envs: 64
      net: {hidden: [128], activation: relu, cnn: true, convolutions: [[64, 4, 1], [64, 2, 1]]}
      selfplay: {opponents: {current: 0.3, pool: 0.5, random: 0.2}}
      algo: {rollout_steps: 32, epochs: 3, lr: 1e-3, lr_decay_to: 0.05, gamma: 0.9, entropy_coef: 0.005}

  - envs: ["*"]
    game: true
    settings:
      steps: 1M
      envs: 64
      net: {hidden: [256, 256], activation: relu, normalizer: peak}
      algo: {rollout_steps: 32, epochs: 3, lr: 1e-3, lr_decay_to: 0.05, gamma: 1, entropy_coef: 0.02,
             normalize_obs: true, normalize_reward: true}

  - envs: ["*"]
    recurrent: true
    settings:
      steps: 300k
      envs: 16
      net: {hidden: [64]}
      algo: {rollout_steps: 32, sequence_length: 16, epochs: 8, minibatches: 2, lr: 1e-3, lr_decay_to: 0.05,
             gamma: 0.98, gae_lambda: 0.9, normalize_obs: true, normalize_reward: true}
  - envs: ["CartPole-v*", "gymnax/CartPole-v*"]
    settings:
      algo: {rollout_steps: 32, epochs: 10, minibatches: 1, lr: 1e-3, lr_decay_to: 0.05, gamma: 0.98, gae_lambda: 0.8}
  - envs: ["Acrobot-v*", "gymnax/Acrobot-v*"]
    settings:
      steps: 500k
      envs: 16
      algo: {rollout_steps: 128, minibatches: 8, lr: 1e-3, lr_decay_to: 0.05, gae_lambda: 0.94,
             normalize_obs: true, normalize_reward: true}
  - envs: ["LunarLander-v*"]
    settings:
      steps: 1M
      envs: 16
      algo: {rollout_steps: 256, minibatches: 16, lr: 1e-3, lr_decay_to: 0.05, gamma: 0.999, gae_lambda: 0.98,
             entropy_coef: 0.01, normalize_obs: true, normalize_reward: true}
  - envs: ["Pendulum-v*", "gymnax/Pendulum-v*"]
    settings:
      steps: 200k
      algo: {rollout_steps: 256, epochs: 10, minibatches: 16, lr: 1e-3, lr_decay_to: 0.05, gamma: 0.9,
             normalize_obs: true, normalize_reward: true}
  - envs: ["HalfCheetah-v*", "Hopper-v*", "Walker2d-v*", "Ant-v*", "Humanoid-v*"]
    settings:
      steps: 1M
      algo: {rollout_steps: 256, epochs: 10, minibatches: 16, lr_decay_to: 0.05, normalize_obs: true,
             normalize_reward: true}
  # Schulman et al. 2017.
  - envs: ["ALE/*"]
    settings:
      steps: 10M
      net: {hidden: [512], activation: relu}
      algo: {lr: 2.5e-4, lr_decay_to: 0.05, clip: 0.1, entropy_coef: 0.01, clip_reward: 1}
  - envs: ["gymnax/*-MinAtar"]
    settings:
      steps: 10M
      envs: 64
      net: {cnn: false, activation: relu}
      algo: {rollout_steps: 128, minibatches: 8, lr: 5e-3, lr_decay_to: 0.05, entropy_coef: 0.01}
  - envs: ["*"]
    settings:
      algo: {normalize_obs: true, normalize_reward: true}
search:
  algo:
    lr: log(1e-4,5e-3)
    lr_decay_to: [0.05, 1]
    gamma: [0.9, 0.98, 0.99, 0.995, 0.999]
    gae_lambda: uniform(0.8,1)
    entropy_coef: log(1e-4,5e-2)
    clip: uniform(0.1,0.4)
    epochs: [4, 10]
    minibatches: [4, 16]
