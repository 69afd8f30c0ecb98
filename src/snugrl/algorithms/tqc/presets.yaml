extends: sac
