job: {task: digits, iterations: 20}
correction: [fednova, fedprox]
