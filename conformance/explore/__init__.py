"""Generated scenarios: what they are made of, the rules that each is held to, and the search for smallest failures."""
