"""FedProx, which pulls local training back to the model."""
