"""afresh"""
