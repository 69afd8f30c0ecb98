extends: qmix
defaults:
  net: {hidden: [32], recurrent: none}
rules:
  - why: a transformer is unsteady at QMIX's rate
    settings:
      algo: {lr: 1e-3}
presets:
  - envs: ["jaxmarl/MPE_simple_spread_v3", "pettingzoo/mpe/simple_spread*"]
    when: {obs_size: 18}
    why: an agent observes itself, three landmarks, two others and their messages
    settings:
      replay: {capacity: 135k}
      algo: {entities: [[1, 4], [3, 2], [2, 2], [1, 4]], lr: 1.5e-3, lr_decay_to: 0.05, gamma: 0.9, n_step: 3,
             normalize_reward: true, target_every: 100, updates_per_step: 0.00462963}
  - envs: ["jaxmarl/MPE_*", "pettingzoo/mpe/*"]
    why: as for simple_spread, with observations left uncut
    settings:
      replay: {capacity: 135k}
      algo: {lr: 1.5e-3, lr_decay_to: 0.05, gamma: 0.9, n_step: 3, normalize_reward: true, target_every: 100}
