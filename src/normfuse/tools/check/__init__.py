"""The accuracy promise as code: one table of cases and one error rule, for every back end."""
