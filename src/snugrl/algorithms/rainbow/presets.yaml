defaults:
  envs: 1
  net: {activation: relu}
  replay: {prioritized: true}
  algo: {atoms: 51, noisy: true, dueling: true, n_step: 3, epsilon_start: 0, epsilon_end: 0}
rules:
  - why: normalising frees learning from the env's units, and an annealed rate lets the policy settle
    settings:
      algo: {normalize_obs: true, normalize_reward: true, lr_decay_to: 0.05}
  - when: {agents: one, observation: vector}
    why: layer norm keeps a high rate stable, and held random actions explore until the noise has been learned
    settings:
      envs: 8
      net: {hidden: [128, 128], layer_norm: true}
      algo: {lr: 1e-3, batch_size: 128, updates_per_step: 0.125, n_step: 5, target_every: 100, epsilon_start: 1,
             exploration_fraction: 0.2, noise_correlation: 0.9}
presets:
  - envs: ["ALE/*"]
    why: close to Hessel et al. 2018
    settings:
      steps: 10M
      envs: 8
      net: {hidden: [512]}
      replay: {capacity: 1M}
      algo: {lr: 6.25e-5, batch_size: 32, learning_starts: 20k, target_every: 2000, clip_reward: 1, v_min: -10,
             v_max: 10}
assumes:
  algo.normalize_reward: [algo.v_min, algo.v_max]  # A range that is given is in the env's units.
search:
  algo:
    lr: log(5e-5,3e-3)
    lr_decay_to: [0.05, 1]
    n_step: [1, 3, 5]
    target_every: [100, 400]
