defaults:
  steps: 300k
  envs: 8
  net: {hidden: [64], activation: relu, recurrent: lstm}
  replay: {prioritized: true, alpha: 0.9, beta: 0.6}
  algo: {lr: 1e-3, batch_size: 32, sequence_length: 16, burn_in: 8, n_step: 5, dueling: true, target_every: 100,
         updates_per_step: 0.0625}
rules:
  - why: normalising frees learning from the env's units, and an annealed rate lets the policy settle
    settings:
      algo: {normalize_obs: true, normalize_reward: true, lr_decay_to: 0.05}
  - why: a memory takes longer to learn, so exploration lasts longer
    settings:
      algo: {exploration_fraction: 0.2}
presets:
  - envs: ["ALE/*"]
    why: close to Kapturowski et al. 2019, with fewer envs and a smaller replay buffer
    settings:
      steps: 10M
      envs: 32
      net: {hidden: [512]}
      replay: {capacity: 1M}
      algo: {lr: 1e-4, gamma: 0.997, batch_size: 32, sequence_length: 80, burn_in: 40, target_every: 400,
             learning_starts: 50k, updates_per_step: 0.001, epsilon_end: 0.4, epsilon_spread: 7,
             exploration_fraction: 0.02, max_grad_norm: 40, rescale_values: true}
search:
  algo:
    lr: log(1e-4,3e-3)
    gamma: [0.9, 0.98, 0.99, 0.995, 0.999]
    exploration_fraction: uniform(0.02,0.5)
    epsilon_end: log(5e-3,0.2)
    target_every: [100, 400]
