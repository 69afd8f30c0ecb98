# One unclipped step on each short rollout (Mnih et al. 2016).
defaults:
  algo: {rollout_steps: 5, epochs: 1, minibatches: 1, clip: none, gae_lambda: 1, normalize_advantage: false,
         optimizer: rmsprop, lr: 7e-4}
rules:
  - why: normalising frees learning from the env's units, and an annealed rate lets the policy settle
    settings:
      algo: {normalize_obs: true, normalize_reward: true, lr_decay_to: 0.05}
search:
  algo:
    lr: log(1e-4,5e-3)
    lr_decay_to: [0.05, 1]
    gamma: [0.9, 0.98, 0.99, 0.995, 0.999]
    gae_lambda: uniform(0.8,1)
    entropy_coef: log(1e-4,5e-2)
    rollout_steps: [5, 16, 64]
