job: {task: digits, iterations: 5}
aggregation: {kind: midrange, quantile: 0.2}
