"""The forms that client and server share: observations, steps and msgpack."""
