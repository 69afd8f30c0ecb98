extends: td3bc
search:
  algo:
    lr: log(1e-4,3e-3)
    expectile: uniform(0.6,0.95)
    beta: log(0.5,10)
