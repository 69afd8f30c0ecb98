extends: qmix
defaults:
  algo: {mixer: none}
presets:
  - envs: ["jaxmarl/MPE_*", "pettingzoo/mpe/*"]
    why: the other agents' moves are noise to an independent learner, so its returns take one step
    settings:
      replay: {capacity: 135k}
      algo: {lr: 5e-3, lr_decay_to: 0.05, gamma: 0.9, max_grad_norm: 25, updates_per_step: 0.00925926, target_every: 50,
             dueling: true}
