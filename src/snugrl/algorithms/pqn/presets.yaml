defaults:
  steps: 500k
  envs: 32
  net: {hidden: [128, 128], activation: relu, layer_norm: true}
  algo: {max_grad_norm: 10}
rules:
  - why: normalising frees learning from the env's units, and an annealed rate lets the policy settle
    settings:
      algo: {normalize_obs: true, normalize_reward: true, lr_decay_to: 0.05}
  - why: a high rate and several epochs make the most of each rollout, and held random actions explore far
    settings:
      rollout_size: 1024
      algo: {lr: 1e-3, epochs: 4, minibatches: 8, q_lambda: 0.65, exploration_fraction: 0.2, noise_correlation: 0.9}
  - when: {jax: true, budget: {from: 2M}}
    why: steps cost next to nothing, so fresh ones are better than more epochs
    settings:
      envs: 128
      rollout_size: 4096
      algo: {epochs: 2, minibatches: 16}
  - when: {agents: one, jax: true, gpu: true, budget: {from: 10M}}
    why: a GPU steps a thousand envs as quickly as one
    settings:
      envs: 1024
      rollout_size: 32768
      algo: {minibatches: 64}
  - when: {agents: game}
    why: the discount prefers a win now to one later, and exploration lasts while the opponent changes
    settings:
      net: {normalizer: peak}
      algo: {gamma: 0.95, exploration_fraction: 0.5, epsilon_end: 0.1, noise_correlation: 0}
search:
  algo:
    lr: log(1e-4,3e-3)
    gamma: [0.9, 0.98, 0.99, 0.995, 0.999]
    q_lambda: uniform(0.3,0.95)
    exploration_fraction: uniform(0.02,0.5)
    epsilon_end: log(5e-3,0.2)
    epochs: [2, 4]
