"""The rendezvous: how the workers' supervisors meet and stay in touch."""
