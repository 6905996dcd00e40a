"""The private Postgres cluster that Trialyard runs when it is given no database."""
