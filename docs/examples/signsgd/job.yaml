job: {task: digits, iterations: 40}
compression: sign
