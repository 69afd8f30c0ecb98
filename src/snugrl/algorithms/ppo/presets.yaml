rules:
  - why: normalising frees learning from the env's units, and an annealed rate lets the policy settle
    settings:
      algo: {normalize_obs: true, normalize_reward: true, lr_decay_to: 0.05}
  - when: {agents: one, recurrent: false, observation: vector}
    why: a small network can take many large steps, if advantages that are only noise are not scaled up
    settings:
      rollout_size: 2048
      algo: {lr: 1e-3, epochs: 10, minibatches: 16, gamma: 0.995, normalize_advantage: center, entropy_coef: 0.01}
  - when: {agents: one, recurrent: false, observation: vector, actions: continuous}
    why: this much noise still finds a gait, and leaves little to unlearn for precise control
    settings:
      algo: {log_std_init: -0.35}
  - when: {agents: one, recurrent: false, observation: vector, action_size: {from: 4}}
    why: entropy and KL add up over many actions, so there is no bonus and a KL guard; SiLU and a shorter horizon suit gaits
    settings:
      net: {activation: silu}
      algo: {entropy_coef: 0, target_kl: 0.03, gamma: 0.99}
  - when: {agents: one, recurrent: false, observation: vector, budget: {under: 50k}}
    why: short rollouts give a short run enough updates
    settings:
      rollout_size: 512
      algo: {minibatches: 4}
  - when: {agents: one, recurrent: false, observation: image}
    why: convolutions are costly and overfit a rollout, so they keep few epochs, and images need more features
    settings:
      rollout_size: 1024
      net: {hidden: [256], activation: relu}
      algo: {lr: 5e-4, entropy_coef: 0.01}
  - when: {agents: one, recurrent: false, jax: true, budget: {from: 2M}}
    why: steps cost next to nothing, so fresh ones are better than more epochs
    settings:
      envs: 64
      rollout_size: 8192
      algo: {lr: 2e-3, epochs: 4, minibatches: 16}
  - when: {agents: one, recurrent: false, jax: true, budget: {from: 2M}, actions: continuous}
    why: over so many updates the noise becomes small, and then one large step would throw the policy off
    settings:
      algo: {lr: 5e-4}
  # Envs that start together are at the same point of a long episode, so shorter rollouts would forget the other points.
  - when: {agents: one, recurrent: false, jax: true, gpu: true, budget: {from: 10M}, obs_size: {under: 2000}}
    why: a GPU steps a thousand envs as quickly as one
    settings:
      envs: 1024
      rollout_size: 131072
      algo: {minibatches: 64}
  - when: {agents: one, recurrent: false, jax: true, gpu: true, budget: {from: 50M}, obs_size: {under: 2000}}
    why: a budget this large leaves enough updates for still larger batches
    settings:
      envs: 4096
      rollout_size: 524288
  - when: {agents: one, recurrent: true}
    why: short sequences and a short horizon make a memory easier to learn
    settings:
      steps: 300k
      envs: 16
      net: {hidden: [64]}
      algo: {rollout_steps: 32, sequence_length: 16, epochs: 8, minibatches: 2, lr: 1e-3, gamma: 0.98, gae_lambda: 0.9}
  - when: {agents: one, recurrent: true, observation: vector}
    why: a policy that has learned stays so if it sees slow drifts, and advantages that are only noise are not scaled up
    settings:
      algo: {gamma: 0.99, normalize_advantage: center}
  - when: {agents: game}
    why: the result of the whole game counts, and entropy keeps self-play from settling on one line
    settings:
      steps: 1M
      envs: 64
      net: {hidden: [256, 256], activation: relu, normalizer: peak}
      algo: {rollout_steps: 32, epochs: 3, lr: 1e-3, gamma: 1, entropy_coef: 0.02}
  # The discount prefers a win now to one later. These kernels fit the smallest board that counts as an image.
  - when: {agents: game, recurrent: false, observation: image, obs_size: {under: 2000}}
    why: convolutions see a board's patterns anywhere, and random play leads to positions that self-play never shows
    settings:
      net: {hidden: [128], cnn: true, convolutions: [[64, 4, 1], [64, 2, 1]]}
      selfplay: {opponents: {current: 0.3, pool: 0.5, random: 0.2}}
      algo: {lr: 2e-3, epochs: 4, gamma: 0.9, entropy_coef: 0.005}
  - when: {agents: game, recurrent: false, jax: true, budget: {from: 2M}}
    why: games cost next to nothing, so fresh ones are better than more epochs
    settings:
      algo: {epochs: 2}
  - when: {agents: game, recurrent: false, jax: true, budget: {from: 2M}, observation: image, obs_size: {under: 2000}}
    why: a long run on a board can sharpen its moves, and more random play keeps it from forgetting plain threats
    settings:
      selfplay: {opponents: {current: 0.2, pool: 0.4, random: 0.4}}
      algo: {entropy_coef: 0.002}
  - when: {agents: game, recurrent: true}
    why: the recurrent cell takes the place of a layer
    settings:
      net: {hidden: [128]}
      algo: {sequence_length: 16}
  - when: {warmup: true}
    why: small steps keep what the policy knows already
    settings:
      algo: {lr: 1e-4, critic_lr: 1e-3, target_kl: 0.02, entropy_coef: 0}
presets:
  - envs: ["openspiel/*poker*", "rlcard/*holdem", "pettingzoo/classic/*holdem*"]
    when: {agents: game, recurrent: false}
    why: poker needs a policy that mixes its moves, and a large entropy bonus keeps self-play from circling round it
    settings:
      steps: 1M
      envs: 128
      net: {hidden: [128, 128], activation: relu}
      selfplay: {opponents: current}
      algo: {rollout_steps: 32, epochs: 2, lr: 1e-3, lr_decay_to: 0.02, gamma: 1, entropy_coef: 0.1}
  - envs: ["ALE/*"]
    when: {recurrent: false}
    why: close to Schulman et al. 2017
    settings:
      steps: 10M
      net: {hidden: [512], activation: relu}
      algo: {lr: 2.5e-4, lr_decay_to: 0.05, clip: 0.1, entropy_coef: 0.01, clip_reward: 1}
  - envs: ["gymnax/*-MinAtar"]
    when: {recurrent: false, gpu: true, budget: {from: 10M}}
    why: tuned on Breakout, where a flat board and a small network train fastest, with the envs that fill a GPU
    settings:
      steps: 10M
      envs: 1024
      net: {cnn: false, activation: relu}
      algo: {rollout_steps: 32, minibatches: 32, lr: 5e-3, lr_decay_to: 0.05, entropy_coef: 0.01}
  - envs: ["gymnax/*-MinAtar"]
    when: {recurrent: false}
    why: tuned on Breakout, where a flat board and a small network train fastest
    settings:
      steps: 10M
      envs: 64
      net: {cnn: false, activation: relu}
      algo: {rollout_steps: 128, minibatches: 8, lr: 5e-3, lr_decay_to: 0.05, entropy_coef: 0.01}
assumes:
  algo.sequence_length: [algo.rollout_steps]  # It must divide the rollout.
search:
  algo:
    lr: log(1e-4,5e-3)
    lr_decay_to: [0.05, 1]
    gamma: [0.9, 0.98, 0.99, 0.995, 0.999]
    gae_lambda: uniform(0.8,1)
    entropy_coef: log(1e-4,5e-2)
    clip: uniform(0.1,0.4)
    epochs: [4, 10]
    minibatches: [4, 16]
