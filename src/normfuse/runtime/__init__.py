"""From a public function to its kernel: one route, one cache and one autograd Function."""
