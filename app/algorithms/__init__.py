"""The protocols and stages. Each is a folder with its server half and any client half."""
