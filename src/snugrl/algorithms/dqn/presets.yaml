defaults:
  envs: 1
  net: {activation: relu}
rules:
  - why: normalising frees learning from the env's units, and an annealed rate lets the policy settle
    settings:
      algo: {normalize_obs: true, normalize_reward: true, lr_decay_to: 0.05}
  - when: {agents: one}
    why: 3-step returns spread a reward quickly, layer norm keeps values stable, and held random actions explore far
    settings:
      envs: 8
      net: {hidden: [128, 128], layer_norm: true}
      algo: {lr: 1e-3, batch_size: 128, updates_per_step: 0.125, n_step: 3, dueling: true, target_every: 100,
             exploration_fraction: 0.35, noise_correlation: 0.97}
  - when: {agents: one, budget: {from: 50k}}
    why: such a run learns as well, in less time, on more envs or with smaller batches
    settings:
      envs: 16
      algo: {lr: 1.5e-3, batch_size: 96}
  - when: {agents: one, observation: image}
    why: convolutions are costly and need a lower rate, and images need more features
    settings:
      net: {hidden: [256]}
      algo: {lr: 3e-4, batch_size: 32, updates_per_step: 0.25, target_every: 500}
  - when: {agents: game}
    why: a move is cheap, so many games run at once, and exploration lasts while the opponent changes
    settings:
      steps: 500k
      envs: 32
      net: {hidden: [128, 128], normalizer: peak}
      algo: {lr: 5e-4, lr_decay_to: 0.1, batch_size: 128, updates_per_step: 0.0625, n_step: 3, dueling: true,
             exploration_fraction: 0.3}
presets:
  - envs: ["ALE/Pong-v*"]
    why: a small network that learns the game on a CPU within a million steps
    settings:
      steps: 1M
      envs: 8
      net: {hidden: [256], convolutions: [[16, 4, 4], [32, 4, 2], [32, 3, 1]]}
      replay: {capacity: 200k, prioritized: true}
      algo: {lr: 3e-4, lr_decay_to: 0.3, batch_size: 32, learning_starts: 10k, n_step: 5, double: false, dueling: true,
             target_every: 500, exploration_fraction: 0.08, epsilon_end: 0.01, clip_reward: 1, huber_delta: 1}
  - envs: ["ALE/*"]
    why: close to Mnih et al. 2015, with Adam and double targets
    settings:
      steps: 10M
      envs: 8
      net: {hidden: [512]}
      replay: {capacity: 1M}
      algo: {lr: 1e-4, batch_size: 32, learning_starts: 20k, target_every: 2000, epsilon_end: 0.01, clip_reward: 1,
             huber_delta: 1}
assumes:
  algo.normalize_reward: [algo.v_min, algo.v_max]  # A range that is given is in the env's units.
search:
  algo:
    lr: log(5e-5,3e-3)
    lr_decay_to: [0.05, 1]
    gamma: [0.9, 0.98, 0.99, 0.995, 0.999]
    exploration_fraction: uniform(0.02,0.5)
    epsilon_end: log(5e-3,0.2)
    n_step: [1, 3, 5]
    target_every: [100, 400]
