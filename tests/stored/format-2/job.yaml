job: {task: {kind: digits, hidden: 2}, iterations: 2, keep: 1, state_dir: state}
rounds: {clients: 2}
optimizer: {kind: adam, lr: 0.1}
tables:
  items: {dim: 2, init: zeros, optimizer: {kind: sgd, lr: 1, momentum: 0.5}}
