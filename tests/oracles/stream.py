"""The random stream, from its definition, in Python integers."""

from itertools import count

M = 2**32


def philox(counter, key):
    c, k = list(counter), list(key)
    for _ in range(10):
        p, q = 0xD2511F53 * c[0], 0xCD9E8D57 * c[2]
        c = [q // M ^ c[1] ^ k[0], q % M, p // M ^ c[3] ^ k[1], p % M]
        k = [(k[0] + 0x9E3779B9) % M, (k[1] + 0xBB67AE85) % M]
    return c


def threefry(counter, key):
    keys = [*key, 0x1BD11BDA ^ key[0] ^ key[1]]
    a, b = (counter[0] + keys[0]) % M, (counter[1] + keys[1]) % M
    for r in range(20):
        a = (a + b) % M
        turned = b << [13, 15, 26, 6, 17, 29, 16, 24][r % 8]
        b = (turned % M + turned // M) ^ a
        if r % 4 == 3:
            s = r // 4 + 1
            a, b = (a + keys[s % 3]) % M, (b + keys[(s + 1) % 3] + s) % M
    return [a, b]


def digit(alg, seed, index, k):
    key = (seed % M, seed // M)
    j, half = divmod(index, 8 if alg == "philox" else 4)
    words = philox((j % M, j // M, k, 0), key) if alg == "philox" else threefry((j % M, j // M + k * 2**24), key)
    return words[half // 2] >> (16 * (half % 2)) & 0xFFFF


def below(alg, seed, index):
    """The function of f that says whether this element's U is less."""

    def decide(f):
        for k in count():
            if f == 0:
                return False
            wanted, f = divmod(f * 65536, 1)
            if (drawn := digit(alg, seed, index, k)) != wanted:
                return drawn < wanted

    return decide
