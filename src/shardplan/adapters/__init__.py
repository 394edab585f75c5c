"""All that Shardplan knows of transformers and peft."""
