"""`chain`: a contraction, a softmax or a function of it, and a second contraction."""
