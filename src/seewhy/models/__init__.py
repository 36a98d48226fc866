"""A model and its parts: `Backbone`, `Head` and `Classifier`, and how they are opened and saved."""
