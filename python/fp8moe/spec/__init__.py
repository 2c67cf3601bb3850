"""What a layer is, in the one form that back ends read: its activation, weights, descriptor and call arguments."""
