job: {task: digits, iterations: 25, state_dir: state}
rounds: {clients: 3}
