"""Every use of torch's private API, each with its reason: about calls, and about modules."""
