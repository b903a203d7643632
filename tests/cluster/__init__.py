"""This is a package so that its Ray head, which keeps a CPU partly busy, stops before the other tests start."""
