defaults:
  steps: 2M
  net: {hidden: [64], activation: relu, recurrent: gru}
  algo: {lr: 1e-3, batch_size: 32, learning_starts: 10k, updates_per_step: 0.005, target_every: 200}
rules:
  - why: normalising frees learning from the env's units
    settings:
      algo: {normalize_obs: true, normalize_reward: true}
  - why: an annealed rate lets the agents settle on each other
    settings:
      algo: {lr: 2e-3, lr_decay_to: 0.05}
  - when: {time_limit: {under: 50}}
    why: a horizon far past the episode's end only adds the other agents' noise, and short episodes make cheap updates
    settings:
      algo: {gamma: 0.9, target_every: 50}
presets:
  # An episode has 27 rows, so 8 envs give an update for each round of episodes.
  - envs: ["jaxmarl/MPE_*", "pettingzoo/mpe/*"]
    why: close to Rutherford et al. 2024, with 3-step returns and a lower rate, which are steadier
    settings:
      replay: {capacity: 135k}
      algo: {lr: 3e-3, lr_decay_to: 0.05, gamma: 0.9, n_step: 3, max_grad_norm: 25, updates_per_step: 0.00462963}
  - envs: ["smax/*"]
    why: tuned on 3m, whose rewards are small
    settings:
      envs: 16
      replay: {capacity: 300k}
      algo: {lr_decay_to: 0.1, updates_per_step: 0.00390625, target_every: 80, reward_scale: 10}
search:
  algo:
    lr: log(2e-4,8e-3)
    lr_decay_to: [0.05, 1]
    gamma: [0.9, 0.95, 0.99]
    exploration_fraction: uniform(0.02,0.5)
    n_step: [1, 3]
    target_every: [50, 200]
