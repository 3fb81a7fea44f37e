"""Who may come in: invites, join requests and knocks."""
