"""What the fused runner needs for guessing: a 4-bit copy of the model, and a way to take wrong guesses back."""
