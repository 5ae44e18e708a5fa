# Goes over iid.yaml.
job:
  task: {kind: fashion:Fashion, alpha: 0.5}
  state_dir: runs/dirichlet
