"""Reading and writing safetensors checkpoints. Nothing here imports transformers, or unpickles."""
