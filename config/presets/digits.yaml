# Ten clients, each with a lopsided share of scikit-learn's digits, train one small network.
job:
  task: {kind: digits, alpha: 0.5}
  iterations: 40
  seed: 0
  plan: {epochs: 3, learning_rate: 0.2, batch_size: 32}
rounds:
  clients: 10
aggregation: fedavg
