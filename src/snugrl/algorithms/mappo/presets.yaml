defaults:
  steps: 5M
  envs: 16
presets:
  # MPE's cooperative tasks. The others have rivals.
  - envs: ["jaxmarl/MPE_*spread*", "jaxmarl/MPE_*reference*", "pettingzoo/mpe/*spread*", "pettingzoo/mpe/*reference*"]
    recurrent: either
    settings:
      algo: {lr: 2e-3, lr_decay_to: 0.05, gamma: 0.95, entropy_coef: 0.01, normalize_reward: true, team_reward: true}
  - envs: ["jaxmarl/MPE_*", "pettingzoo/mpe/*"]
    recurrent: either
    settings:
      algo: {lr: 2e-3, lr_decay_to: 0.05, gamma: 0.95, entropy_coef: 0.01, normalize_reward: true}
  # With the team's reward, what the others win after a unit's death counts for its last actions.
  - envs: ["smax/*"]
    recurrent: either
    settings:
      steps: 10M
      envs: 64
      net: {hidden: [128, 128], activation: relu}
      algo: {lr: 2e-3, lr_decay_to: 0.05, max_grad_norm: 0.25, normalize_reward: true, team_reward: true}
  # Sized to fit, not tuned: a step of its 20 agents is 9 MB.
  - envs: ["pettingzoo/butterfly/pistonball-*"]
    recurrent: either
    settings:
      envs: 2
      algo: {rollout_steps: 16, batch_size: 8, normalize_reward: true}
  - envs: ["*"]
    recurrent: either
    settings:
      algo: {normalize_obs: true, normalize_reward: true}
search:
  algo:
    lr: log(1e-4,5e-3)
    lr_decay_to: [0.05, 1]
    gamma: [0.9, 0.98, 0.99, 0.995, 0.999]
    gae_lambda: uniform(0.8,1)
    entropy_coef: log(1e-4,5e-2)
    clip: uniform(0.1,0.4)
    epochs: [2, 4, 10]
