defaults:
  envs: 1
  net: {hidden: [256, 256], activation: relu}
  replay: {capacity: 1M}
  algo: {batch_size: 256, updates_per_step: 1, max_grad_norm: none, critics: 1, target_noise: 0, policy_every: 1}
presets:
  - envs: ["Pendulum-v*", "gymnax/Pendulum-v*"]
    settings:
      steps: 20k
      net: {hidden: [128, 128]}
      replay: {capacity: 100k}
      algo: {lr: 1e-3, lr_decay_to: 0.1, gamma: 0.98, batch_size: 128}
  - envs: ["HalfCheetah-v*", "Hopper-v*", "Walker2d-v*", "Ant-v*", "Humanoid-v*"]
    settings:
      steps: 1M
      algo: {learning_starts: 10k}
  - envs: ["*"]
    game: either
    settings:
      algo: {normalize_obs: true, normalize_reward: true}
search:
  algo:
    lr: log(1e-4,3e-3)
    gamma: [0.9, 0.98, 0.99, 0.995, 0.999]
    tau: log(2e-3,5e-2)
    n_step: [1, 3]
    action_noise: log(0.05,0.5)
