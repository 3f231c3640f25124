"""The messages and conventions that the controller, launchers and ranks share."""
