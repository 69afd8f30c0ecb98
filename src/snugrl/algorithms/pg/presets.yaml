# REINFORCE with a learned baseline (Williams 1992): whole returns, bootstrapped only where a rollout is cut.
defaults:
  algo: {rollout_steps: 256, epochs: 1, minibatches: 1, clip: none, gae_lambda: 1, lr: 3e-3}
rules:
  - why: normalising frees learning from the env's units, and an annealed rate lets the policy settle
    settings:
      algo: {normalize_obs: true, normalize_reward: true, lr_decay_to: 0.05}
search:
  algo:
    lr: log(3e-4,2e-2)
    lr_decay_to: [0.05, 1]
    gamma: [0.9, 0.98, 0.99, 0.995, 0.999]
    entropy_coef: log(1e-4,5e-2)
    rollout_steps: [64, 256]
