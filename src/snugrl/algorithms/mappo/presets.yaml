defaults:
  steps: 5M
  envs: 16
rules:
  - why: normalising frees learning from the env's units
    settings:
      algo: {normalize_obs: true, normalize_reward: true}
  - why: a batch holds every agent, so it bears a high rate, and entropy keeps agents from settling before their partners do
    settings:
      algo: {lr: 2e-3, lr_decay_to: 0.05, entropy_coef: 0.01}
  - when: {jax: true, gpu: true, recurrent: false, budget: {from: 10M}, time_limit: {under: 200}}
    why: a GPU steps a thousand envs as quickly as one
    settings:
      envs: 1024
      rollout_size: 32768
      algo: {minibatches: 32}
  - when: {observation: image}
    why: convolutions need a lower rate
    settings:
      algo: {lr: 5e-4}
  - when: {time_limit: {under: 50}}
    why: a horizon far past the episode's end only adds the other agents' noise to the values
    settings:
      algo: {gamma: 0.95}
  - when: {obs_size: {from: 100k}}
    why: a step of such agents takes megabytes, so rollouts and batches are sized to fit, and not tuned
    settings:
      envs: 2
      algo: {rollout_steps: 16, batch_size: 8}
presets:
  - envs: ["jaxmarl/MPE_*spread*", "jaxmarl/MPE_*reference*", "pettingzoo/mpe/*spread*", "pettingzoo/mpe/*reference*"]
    why: tuned on simple_spread, with one reward for the team since these tasks are cooperative
    settings:
      algo: {lr: 2e-3, lr_decay_to: 0.05, gamma: 0.95, entropy_coef: 0.01, normalize_reward: true, team_reward: true}
  - envs: ["jaxmarl/MPE_*", "pettingzoo/mpe/*"]
    why: tuned on simple_spread, with each agent's own reward since these tasks may have rivals
    settings:
      algo: {lr: 2e-3, lr_decay_to: 0.05, gamma: 0.95, entropy_coef: 0.01, normalize_reward: true}
  - envs: ["smax/*"]
    why: with the team's reward, what the others win after a unit's death counts for its last actions
    settings:
      steps: 10M
      envs: 64
      net: {hidden: [128, 128], activation: relu}
      algo: {lr: 2e-3, lr_decay_to: 0.05, max_grad_norm: 0.25, normalize_reward: true, team_reward: true}
  - envs: ["jaxmarl/overcooked*"]
    why: a kitchen is too small for convolutions, and its layers of 0s and 1s need no normalising
    settings:
      envs: 64
      net: {cnn: false, activation: relu}
      algo: {lr: 1e-3, lr_decay_to: 0.02, entropy_coef: 0.01, epochs: 2, minibatches: 8, normalize_reward: true}
  - envs: ["jaxmarl/hanabi"]
    why: small batches give millions of steps enough updates, and its bits need no normalising
    settings:
      steps: 10M
      envs: 128
      net: {hidden: [128, 128], activation: relu}
      algo: {rollout_steps: 32, epochs: 2, lr: 1e-3, lr_decay_to: 0.05, entropy_coef: 0.01, normalize_reward: true}
search:
  algo:
    lr: log(1e-4,5e-3)
    lr_decay_to: [0.05, 1]
    gamma: [0.9, 0.98, 0.99, 0.995, 0.999]
    gae_lambda: uniform(0.8,1)
    entropy_coef: log(1e-4,5e-2)
    clip: uniform(0.1,0.4)
    epochs: [2, 4, 10]
