"""Who may talk to the coordinator: certificates, invites, credentials and the audit log."""
