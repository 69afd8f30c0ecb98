defaults:
  steps: 500k
  envs: 8
  net: {hidden: [128, 128], activation: relu}
  replay: {capacity: 500k}
  algo: {batch_size: 128, updates_per_step: 0.0625, learning_starts: 5000, max_grad_norm: none}
rules:
  - why: normalising frees learning from the env's units, and an annealed rate lets the policy settle
    settings:
      algo: {normalize_obs: true, normalize_reward: true, lr: 1e-3, lr_decay_to: 0.05}
  - why: 3-step returns spread a reward quickly, and a short horizon keeps the teammates' noise out of the values
    settings:
      algo: {n_step: 3, gamma: 0.95, entropy_coef_init: 0.3, tau: 0.01}
search:
  algo:
    lr: log(1e-4,3e-3)
    gamma: [0.9, 0.95, 0.99]
    tau: log(2e-3,5e-2)
    n_step: [1, 3]
