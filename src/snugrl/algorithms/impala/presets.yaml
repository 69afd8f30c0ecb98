rules:
  - why: normalising frees learning from the env's units, and an annealed rate lets the policy settle
    settings:
      algo: {normalize_obs: true, normalize_reward: true, lr_decay_to: 0.05}
  - when: {observation: vector}
    why: a small network learns more from frequent, larger steps
    settings:
      algo: {rollout_steps: 16, lr: 1e-3, entropy_coef: 0.001}
presets:
  - envs: ["ALE/*"]
    when: {recurrent: false}
    why: close to Espeholt et al. 2018
    settings:
      steps: 50M
      envs: 32
      net: {hidden: [512], activation: relu}
      algo: {lr_decay_to: 0.05, clip_reward: 1}
search:
  algo:
    lr: log(1e-4,5e-3)
    lr_decay_to: [0.05, 1]
    gamma: [0.9, 0.98, 0.99, 0.995, 0.999]
    gae_lambda: uniform(0.8,1)
    entropy_coef: log(1e-4,5e-2)
