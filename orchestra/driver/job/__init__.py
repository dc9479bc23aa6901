"""What a verb starts from: settings, a saved model, the input, and whom to tell how it goes."""
