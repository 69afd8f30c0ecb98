defaults:
  envs: 1
  net: {hidden: [256, 256], activation: relu}
  replay: {capacity: 1M}
  algo: {batch_size: 256, updates_per_step: 1, max_grad_norm: none, critics: 1, target_noise: 0, policy_every: 1}
rules:
  - why: normalising frees learning from the env's units, and an annealed rate lets the policy settle
    settings:
      algo: {normalize_obs: true, normalize_reward: true, lr_decay_to: 0.05}
  - when: {agents: one}
    why: 3-step returns spread a reward quickly, and smooth noise explores further than jitter does
    settings:
      algo: {n_step: 3, noise_correlation: 0.8, learning_starts: 2000}
  - when: {observation: vector, budget: {under: 500k}}
    why: a short run needs a higher rate
    settings:
      algo: {lr: 1e-3}
  - when: {observation: vector, obs_size: {under: 16}}
    why: a small problem learns as well on a small network, in under half the time
    settings:
      net: {hidden: [128, 128]}
      algo: {batch_size: 128}
  - when: {data: true}
    why: layer norm keeps a critic from overrating actions that the dataset lacks, and the dataset needs no warm-up
    settings:
      net: {layer_norm: true}
      algo: {learning_starts: 500}
  - when: {warmup: true}
    why: a slow actor keeps what the policy knows already
    settings:
      algo: {lr: 1e-4, critic_lr: 1e-3, learning_starts: 500}
search:
  algo:
    lr: log(1e-4,3e-3)
    gamma: [0.9, 0.98, 0.99, 0.995, 0.999]
    tau: log(2e-3,5e-2)
    n_step: [1, 3]
    action_noise: log(0.05,0.5)
