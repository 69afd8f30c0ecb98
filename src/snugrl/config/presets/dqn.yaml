defaults:
  envs: 1
  net: {activation: relu}
presets:
  # With more frequent target copies, values can run away through the states where the time limit cuts an episode.
  - envs: ["CartPole-v*", "gymnax/CartPole-v*"]
    settings:
      net: {hidden: [128, 128]}
      algo: {lr: 1e-3, lr_decay_to: 0.02, batch_size: 128, n_step: 5, target_every: 400, dueling: true,
             exploration_fraction: 0.2}
  - envs: ["Acrobot-v*", "gymnax/Acrobot-v*"]
    settings:
      net: {hidden: [128, 128]}
      algo: {lr: 1e-3, lr_decay_to: 0.02, batch_size: 128, n_step: 3, target_every: 100, dueling: true,
             exploration_fraction: 0.12}
