defaults:
  envs: 1
  net: {activation: relu}
  replay: {prioritized: true}
  algo: {atoms: 51, noisy: true, dueling: true, n_step: 3, epsilon_start: 0, epsilon_end: 0}
presets:
  - envs: ["CartPole-v*", "gymnax/CartPole-v*"]
    settings:
      net: {hidden: [128, 128]}
      algo: {lr: 1e-3, lr_decay_to: 0.02, n_step: 5, target_every: 200, v_min: 0, v_max: 100}
  - envs: ["Acrobot-v*", "gymnax/Acrobot-v*"]
    settings:
      net: {hidden: [128, 128]}
      algo: {lr: 1e-3, lr_decay_to: 0.02, n_step: 5, target_every: 100, v_min: -100, v_max: 0,
             epsilon_start: 1, exploration_fraction: 0.1}
  # Hessel et al. 2018.
  - envs: ["ALE/*"]
    settings:
      steps: 10M
      envs: 8
      net: {hidden: [512]}
      replay: {capacity: 1M}
      algo: {lr: 6.25e-5, batch_size: 32, learning_starts: 20k, target_every: 2000, clip_reward: 1, v_min: -10,
             v_max: 10}
  - envs: ["*"]
    game: either
    settings:
      algo: {normalize_obs: true, normalize_reward: true}
search:
  algo:
    lr: log(5e-5,3e-3)
    lr_decay_to: [0.05, 1]
    n_step: [1, 3, 5]
    target_every: [100, 400]
