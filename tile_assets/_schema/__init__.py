"""What the dataset and the tables look like. Everything else imports from here."""
