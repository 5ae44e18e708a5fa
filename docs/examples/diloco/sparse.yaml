job: {state_dir: runs/sparse}
compression: {kind: top_k, fraction: 0.03, bits: 2}
