"""What a project and its user ask for: settings, and the policy that follows from them."""
