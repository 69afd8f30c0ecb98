extends: qmix
defaults:
  net: {hidden: [32], recurrent: none}
presets:
  - envs: ["jaxmarl/MPE_simple_spread_v3", "pettingzoo/mpe/simple_spread*"]
    when: {obs_size: 18}
    why: an agent observes itself, three landmarks, two others and their messages
    settings:
      replay: {capacity: 135k}
      algo: {entities: [[1, 4], [3, 2], [2, 2], [1, 4]], lr: 3e-3, lr_decay_to: 0.05, gamma: 0.9, n_step: 3,
             max_grad_norm: 25, updates_per_step: 0.00462963}
