defaults:
  envs: 1
  net: {activation: relu}
presets:
  - envs: ["*"]
    game: true
    settings:
      steps: 500k
      envs: 32
      net: {hidden: [128, 128], normalizer: peak}
      algo: {lr: 5e-4, lr_decay_to: 0.1, batch_size: 128, updates_per_step: 0.0625, n_step: 3, dueling: true,
             exploration_fraction: 0.3, normalize_obs: true, normalize_reward: true}

  # With more frequent target copies, values can run away through the states where the time limit cuts an episode.
  - envs: ["CartPole-v*", "gymnax/CartPole-v*"]
    settings:
      net: {hidden: [128, 128]}
      algo: {lr: 1e-3, lr_decay_to: 0.02, batch_size: 128, n_step: 5, target_every: 400, dueling: true,
             exploration_fraction: 0.2, huber_delta: 1}
  - envs: ["Acrobot-v*", "gymnax/Acrobot-v*"]
    settings:
      net: {hidden: [128, 128]}
      algo: {lr: 1e-3, lr_decay_to: 0.02, batch_size: 128, n_step: 3, target_every: 100, dueling: true,
             exploration_fraction: 0.12, huber_delta: 1}
  # Sized for a CPU: a small net, and what it takes to learn the game within a million steps.
  - envs: ["ALE/Pong-v*"]
    settings:
      steps: 1M
      envs: 8
      net: {hidden: [256], convolutions: [[16, 4, 4], [32, 4, 2], [32, 3, 1]]}
      replay: {capacity: 200k, prioritized: true}
      algo: {lr: 3e-4, lr_decay_to: 0.3, batch_size: 32, learning_starts: 10k, n_step: 5, double: false, dueling: true,
             target_every: 500, exploration_fraction: 0.08, epsilon_end: 0.01, clip_reward: 1, huber_delta: 1}
  # Mnih et al. 2015, with Adam and double targets.
  - envs: ["ALE/*"]
    settings:
      steps: 10M
      envs: 8
      net: {hidden: [512]}
      replay: {capacity: 1M}
      algo: {lr: 1e-4, batch_size: 32, learning_starts: 20k, target_every: 2000, epsilon_end: 0.01, clip_reward: 1,
             huber_delta: 1}
  - envs: ["*"]
    settings:
      algo: {normalize_obs: true, normalize_reward: true}
search:
  algo:
    lr: log(5e-5,3e-3)
    lr_decay_to: [0.05, 1]
    gamma: [0.9, 0.98, 0.99, 0.995, 0.999]
    exploration_fraction: uniform(0.02,0.5)
    epsilon_end: log(5e-3,0.2)
    n_step: [1, 3, 5]
    target_every: [100, 400]
