defaults:
  steps: 50k
  envs: 1
  net: {hidden: [256, 256], activation: relu}
  algo: {batch_size: 256, max_grad_norm: none}
rules:
  - why: normalising frees learning from the data's units, and an annealed rate lets the policy settle
    settings:
      algo: {normalize_obs: true, normalize_reward: true, lr_decay_to: 0.05}
  - when: {observation: vector, budget: {under: 500k}}
    why: a short run needs a higher rate
    settings:
      algo: {lr: 1e-3}
  - when: {observation: vector, obs_size: {under: 16}}
    why: a small problem learns as well on a small network, in under half the time
    settings:
      net: {hidden: [128, 128]}
search:
  algo:
    lr: log(1e-4,3e-3)
    q_weight: log(0.5,20)
    n_step: [1, 3]
