# The base of the algorithms that learn from replay. OffPolicySettings declares their keys.
